/** The build imports a style sheet as its minified text, for use in a shadow root. */
declare module "*.css" {
  const text: string;
  export default text;
}
