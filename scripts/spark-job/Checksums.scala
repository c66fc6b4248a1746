package org.apache.spark.spillbench

import com.fasterxml.jackson.databind.JsonNode
import org.apache.spark.spillbench.Json._
import org.apache.spark.sql.{Column, DataFrame}
import org.apache.spark.sql.functions._
import org.apache.spark.sql.types._

/** The output checksum of `row::checksum`, as Spark expressions. */
object Checksums {
  /** Returns one row: the row count of `output`, and its digest under the `DigestMode` `digestMode`. */
  def buildTotals(output: DataFrame, digestMode: JsonNode): DataFrame = {
    // Rename columns by index, since a join may produce duplicate names.
    val rows = output.toDF(output.columns.indices.map("column" + _): _*)
    val fields = rows.schema.toList
    val hashedValues = parseVariant(digestMode) match {
      case ("whole", _) => fields.flatMap(field => flattenValue(col(field.name), field.dataType))
      case ("list_lengths", _) => fields.map(field => flattenValue(col(field.name), field.dataType).head)
      case ("columns", indexes) =>
        getElements(indexes).map(index => fields(index.asInt)).flatMap(field => flattenValue(col(field.name), field.dataType))
    }
    rows.agg(count(lit(1)), sumOrZero(hashValues(hashedValues)))
  }

  /** The low 32 bits of `xxhash64(values)`. A null does not change the hash, but keeps the argument list non-empty. */
  def hashValues(values: List[Column]): Column = maskLow32Bits(xxhash64(lit(null) :: values: _*))

  /** The hash of one item of a list. */
  def hashValue(value: Column, dataType: DataType): Column = hashValues(flattenValue(value, dataType))

  def maskLow32Bits(hash: Column): Column = hash.bitwiseAND(0xffffffffL)

  def sumOrZero(values: Column): Column = coalesce(sum(values), lit(0L))

  /** Returns the scalars that stand for `value` in a hash. They do not depend on the order of items or of a sum. */
  private def flattenValue(value: Column, dataType: DataType): List[Column] = dataType match {
    case BooleanType | ByteType | ShortType | IntegerType => List(value.cast("long"))
    case DateType => List(unix_date(value).cast("long"))
    case FloatType | DoubleType => List((value.cast("double") * Math.PI).cast("float"))
    case StructType(fields) =>
      val namedValue = value.cast(StructType(fields.indices.map(index => StructField(s"field$index", fields(index).dataType))))
      fields.indices.toList.flatMap(index => flattenValue(namedValue.getField(s"field$index"), fields(index).dataType))
    case ArrayType(itemType, _) =>
      val hashSum = aggregate(value, lit(0L), (total, item) => total + hashValue(item, itemType))
      List(array_size(value).cast("long"), hashSum)
    case MapType(keyType, valueType, _) =>
      flattenValue(map_keys(value), ArrayType(keyType)) ++ flattenValue(map_values(value), ArrayType(valueType))
    case _ => List(value)
  }
}
